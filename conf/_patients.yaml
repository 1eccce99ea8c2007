# Only for a label table with no patient column: 12_left.jpg and 12_OD_2.jpg are patient 12.
patient_pattern: '([^/]+?)[ _-](?:left|right|od|os|le|re|l|r)(?![a-z])[^/]*$'

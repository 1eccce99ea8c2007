defaults: [_common, _self_]

kind: folders
path: null
path_pattern: null
missing_ids: null # exclude or separate, for rows with a blank or placeholder patient id
id_format: null # ignore_zeros (007 is 7) or verbatim (ids are not validated)
# Searched in the path below the class directory: 12/a.jpg and 12_left.jpg are patient 12.
patient_pattern: '^([^/]+)/|^(.+?)[ _-](?:left|right|od|os|le|re|l|r)(?![a-z])'

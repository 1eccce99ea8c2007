BEGIN;
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE tokens (person TEXT PRIMARY KEY, token TEXT NOT NULL);
CREATE TABLE photographs (
    id INTEGER PRIMARY KEY, name BLOB NOT NULL, uploaded INTEGER NOT NULL, stamp TEXT NOT NULL, sha256 TEXT
);
CREATE TABLE screenings (
    photograph INTEGER REFERENCES photographs, bundle TEXT, screening TEXT NOT NULL, PRIMARY KEY (photograph, bundle)
);
CREATE TABLE answers (
    id INTEGER PRIMARY KEY, photograph INTEGER NOT NULL REFERENCES photographs, kind TEXT NOT NULL,
    person TEXT NOT NULL, time TEXT NOT NULL, answer TEXT NOT NULL
);
INSERT INTO settings VALUES ('reviewers', '["reviewer"]'), ('graders', '["first", "second"]'), ('rule', '"adjudication"'),
    ('diagnoses', '["dr", "other"]'), ('signs', '["haemorrhage"]'), ('path_pattern', 'null'), ('patient_pattern', 'null');
INSERT INTO tokens VALUES ('reviewer reviewer', 'reviewer-token');
INSERT INTO photographs VALUES (1, CAST('phantom.png' AS BLOB), 0, '0 0', 'ae35dfbf23fdd1562db83882f0e7b0a57cbf3ee36eb587cf997d1036d290df95');
INSERT INTO answers VALUES
    (1, 1, 'grading', 'first', '2027-01-04T12:00:00+00:00', '{"diagnoses":["dr"],"quality":"good","disc":[0.8,0.5],"fovea":[0.5,0.5],"marks":{"6":["haemorrhage"]},"comment":"","informed":false}'),
    (2, 1, 'grading', 'second', '2027-01-04T12:01:00+00:00', '{"diagnoses":["dr"],"quality":"good","disc":[0.8,0.5],"fovea":[0.5,0.5],"marks":{},"comment":"","informed":false}');
PRAGMA user_version = 1;
COMMIT;

-- Format 2: lists sessions by time and by label, and holds detached turns.

-- Without its Z, a time that has no fraction of a second sorts before those that have one.
ALTER TABLE sessions ADD COLUMN recency TEXT AS (
    RTRIM(json_extract(CAST(NULLIF(state, '') AS TEXT), '$.updated_at'), 'Z') || ' ' || id
);
CREATE INDEX by_recency ON sessions (tenant, recency);

CREATE TABLE labels (
    tenant TEXT NOT NULL,
    label TEXT NOT NULL,
    id TEXT NOT NULL,
    recency TEXT NOT NULL,
    number INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    PRIMARY KEY (tenant, label, id)
) WITHOUT ROWID;
CREATE INDEX labels_by_recency ON labels (tenant, label, recency);
CREATE INDEX labels_by_session ON labels (number);

CREATE TABLE detached (
    number INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    request_id TEXT NOT NULL,
    run_id TEXT, -- NULL once it has failed
    is_stopping INTEGER NOT NULL,
    progress BLOB NOT NULL
);
CREATE INDEX running ON detached (is_stopping) WHERE run_id IS NOT NULL;
-- Apart, because a change to a row writes all of it again.
CREATE TABLE detached_requests (
    number INTEGER PRIMARY KEY REFERENCES detached ON DELETE CASCADE,
    request BLOB NOT NULL
);
CREATE TABLE steps (
    number INTEGER NOT NULL REFERENCES detached ON DELETE CASCADE,
    position INTEGER NOT NULL,
    step BLOB NOT NULL,
    PRIMARY KEY (number, position)
) WITHOUT ROWID;

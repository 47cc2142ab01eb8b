-- Format 1. A turn changes one row of `sessions`, and adds its own rows to `messages` and `turns`.
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY,
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    uid TEXT NOT NULL UNIQUE,
    etag TEXT NOT NULL,
    message_count INTEGER NOT NULL,
    state BLOB NOT NULL,
    expires_at REAL,
    UNIQUE (tenant, id)
);
CREATE INDEX expiry ON sessions (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE setups (
    number INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    setup BLOB NOT NULL
);
CREATE TABLE messages (
    number INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    position INTEGER NOT NULL,
    message BLOB NOT NULL,
    UNIQUE (number, position)
);
CREATE TABLE turns (
    number INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    request_id TEXT NOT NULL,
    position INTEGER NOT NULL, -- of its reply
    turn BLOB NOT NULL,
    UNIQUE (number, request_id)
);
CREATE TABLE leases (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    holder TEXT NOT NULL,
    ends_at REAL NOT NULL,
    request_id TEXT,
    is_stopping INTEGER NOT NULL,
    PRIMARY KEY (tenant, id)
) WITHOUT ROWID;

-- COUNT(*) would take time in proportion to the sessions.
CREATE TABLE counts (tenant TEXT PRIMARY KEY, sessions INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE removals (cursor INTEGER PRIMARY KEY, uid TEXT NOT NULL);

CREATE TRIGGER added AFTER INSERT ON sessions BEGIN
    INSERT INTO counts VALUES (new.tenant, 1) ON CONFLICT (tenant) DO UPDATE SET sessions = sessions + 1;
END;
CREATE TRIGGER removed AFTER DELETE ON sessions BEGIN
    UPDATE counts SET sessions = sessions - 1 WHERE tenant = old.tenant;
    INSERT INTO removals (uid) VALUES (old.uid);
END;

-- Format 2, PostgreSQL's first. Request ids are bytes, since text cannot hold a NUL. "C" sorts as the other stores do.
CREATE TABLE format (version integer NOT NULL);
INSERT INTO format VALUES (2);

-- A session's messages and turns. One that no session has is staged, or is left for `purge`.
CREATE TABLE transcripts (
    transcript bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    message_count integer NOT NULL DEFAULT 0,
    bytes bigint NOT NULL DEFAULT 0,
    staged_for text UNIQUE, -- a uid
    purge_at timestamptz
);
CREATE INDEX ON transcripts (purge_at) WHERE purge_at IS NOT NULL;
CREATE TABLE messages (
    transcript bigint REFERENCES transcripts ON DELETE CASCADE,
    position integer,
    message bytea NOT NULL,
    PRIMARY KEY (transcript, position)
);
CREATE TABLE turns (
    transcript bigint REFERENCES transcripts ON DELETE CASCADE,
    request_id bytea,
    position integer NOT NULL, -- of its reply
    turn bytea NOT NULL,
    PRIMARY KEY (transcript, request_id)
);
CREATE INDEX ON turns (transcript, position);

CREATE TABLE sessions (
    tenant text COLLATE "C",
    id text COLLATE "C",
    uid text NOT NULL UNIQUE,
    etag text NOT NULL,
    transcript bigint NOT NULL UNIQUE REFERENCES transcripts,
    setup bytea NOT NULL,
    state bytea NOT NULL,
    recency text COLLATE "C" NOT NULL, -- its position in a listing by time
    expires_at timestamptz,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX ON sessions (tenant, recency);
CREATE INDEX ON sessions (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE labels (
    tenant text COLLATE "C",
    id text COLLATE "C",
    label text COLLATE "C",
    recency text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, id, label),
    FOREIGN KEY (tenant, id) REFERENCES sessions ON DELETE CASCADE
);
CREATE INDEX ON labels (tenant, label, id);
CREATE INDEX ON labels (tenant, label, recency);

CREATE TABLE leases (
    tenant text COLLATE "C",
    id text COLLATE "C",
    holder text NOT NULL,
    ends_at timestamptz NOT NULL,
    request_id bytea,
    is_stopping boolean NOT NULL DEFAULT false,
    PRIMARY KEY (tenant, id)
);
CREATE TABLE detached (
    tenant text COLLATE "C",
    id text COLLATE "C",
    request_id bytea NOT NULL,
    request bytea NOT NULL,
    run_id text, -- NULL once it has failed
    is_stopping boolean NOT NULL DEFAULT false,
    progress bytea NOT NULL,
    PRIMARY KEY (tenant, id),
    FOREIGN KEY (tenant, id) REFERENCES sessions ON DELETE CASCADE
);
CREATE INDEX ON detached (tenant, id) WHERE run_id IS NOT NULL;
CREATE TABLE steps (
    tenant text COLLATE "C",
    id text COLLATE "C",
    position integer,
    step bytea NOT NULL,
    PRIMARY KEY (tenant, id, position),
    FOREIGN KEY (tenant, id) REFERENCES detached ON DELETE CASCADE
);

-- Only the sums count. With one row for a tenant, each of its commits would wait for the last to reach the disk.
CREATE TABLE usage (
    tenant text COLLATE "C",
    shard integer,
    sessions bigint NOT NULL,
    bytes bigint NOT NULL,
    PRIMARY KEY (tenant, shard)
);
-- A counter and no sequence, whose numbers could commit out of order and be missed by a reader.
CREATE TABLE removal_count (count bigint NOT NULL);
INSERT INTO removal_count VALUES (0);
CREATE TABLE removals (number bigint PRIMARY KEY, uid text NOT NULL);

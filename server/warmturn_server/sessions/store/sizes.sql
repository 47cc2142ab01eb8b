-- Format 2: counts the bytes of each session and tenant.
CREATE TABLE sizes (
    number INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    tenant TEXT NOT NULL, -- who pays, also while the session is hidden
    bytes INTEGER NOT NULL
);
CREATE TABLE tenant_sizes (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;

INSERT INTO sizes SELECT number, tenant,
    (SELECT TOTAL(LENGTH(setup)) FROM setups WHERE number = sessions.number)
    + (SELECT TOTAL(LENGTH(message)) FROM messages WHERE number = sessions.number)
    + (SELECT TOTAL(LENGTH(turn)) FROM turns WHERE number = sessions.number)
FROM sessions;
INSERT INTO tenant_sizes SELECT tenant, SUM(bytes) FROM sizes GROUP BY tenant;

CREATE TRIGGER session_sized AFTER INSERT ON sessions BEGIN
    INSERT INTO sizes VALUES (new.number, new.tenant, 0);
END;
CREATE TRIGGER size_changed AFTER UPDATE OF bytes ON sizes BEGIN
    INSERT INTO tenant_sizes VALUES (new.tenant, new.bytes - old.bytes)
    ON CONFLICT (tenant) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER size_removed AFTER DELETE ON sizes BEGIN
    UPDATE tenant_sizes SET bytes = bytes - old.bytes WHERE tenant = old.tenant;
END;

-- REPLACE fires no trigger for the row that it deletes.
CREATE TRIGGER setup_replaced BEFORE INSERT ON setups BEGIN
    UPDATE sizes SET bytes = bytes + LENGTH(new.setup)
        - COALESCE((SELECT LENGTH(setup) FROM setups WHERE number = new.number), 0)
    WHERE number = new.number;
END;
CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
    UPDATE sizes SET bytes = bytes + LENGTH(new.message) WHERE number = new.number;
END;
CREATE TRIGGER message_removed AFTER DELETE ON messages BEGIN
    UPDATE sizes SET bytes = bytes - LENGTH(old.message) WHERE number = old.number;
END;
CREATE TRIGGER turn_added AFTER INSERT ON turns BEGIN
    UPDATE sizes SET bytes = bytes + LENGTH(new.turn) WHERE number = new.number;
END;
CREATE TRIGGER turn_removed AFTER DELETE ON turns BEGIN
    UPDATE sizes SET bytes = bytes - LENGTH(old.turn) WHERE number = old.number;
END;

CREATE TRIGGER hidden_or_shown AFTER UPDATE OF tenant ON sessions BEGIN
    UPDATE counts SET sessions = sessions - 1 WHERE tenant = old.tenant;
    INSERT INTO counts VALUES (new.tenant, 1) ON CONFLICT (tenant) DO UPDATE SET sessions = sessions + 1;
END;

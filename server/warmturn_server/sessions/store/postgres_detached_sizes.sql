-- Format 3: counts the bytes of detached turns, and keeps no steps of those that failed.
DELETE FROM steps WHERE (tenant, id) IN (SELECT tenant, id FROM detached WHERE run_id IS NULL);

ALTER TABLE detached ADD COLUMN step_bytes bigint NOT NULL DEFAULT 0;
UPDATE detached SET step_bytes = (
    SELECT COALESCE(SUM(length(step)), 0) FROM steps WHERE (steps.tenant, steps.id) = (detached.tenant, detached.id)
);
UPDATE format SET version = 3;

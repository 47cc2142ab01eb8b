-- Format 3: counts the bytes of detached turns, and keeps no steps of those that failed.
DROP TRIGGER IF EXISTS older_release;
DELETE FROM steps WHERE number IN (SELECT number FROM detached WHERE run_id IS NULL);

ALTER TABLE detached ADD COLUMN payer TEXT NOT NULL DEFAULT ''; -- its session's tenant
ALTER TABLE detached ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0; -- of its request, progress and steps
UPDATE detached SET payer = (SELECT tenant FROM sessions WHERE number = detached.number), bytes = LENGTH(progress)
    + (SELECT TOTAL(LENGTH(request)) FROM detached_requests WHERE number = detached.number)
    + (SELECT TOTAL(LENGTH(step)) FROM steps WHERE number = detached.number);
CREATE INDEX detached_by_tenant ON detached (payer, bytes);

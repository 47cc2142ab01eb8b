-- Format 3: counts the bytes of detached turns, keeps no steps of those that failed, and holds images.
DELETE FROM steps WHERE (tenant, id) IN (SELECT tenant, id FROM detached WHERE run_id IS NULL);

ALTER TABLE detached ADD COLUMN step_bytes bigint NOT NULL DEFAULT 0;
UPDATE detached SET step_bytes = (
    SELECT COALESCE(SUM(length(step)), 0) FROM steps WHERE (steps.tenant, steps.id) = (detached.tenant, detached.id)
);

ALTER TABLE messages ADD COLUMN image_bytes bigint NOT NULL DEFAULT 0;
CREATE TABLE images (digest text COLLATE "C" PRIMARY KEY, data bytea NOT NULL);
ALTER TABLE images ALTER COLUMN data SET STORAGE EXTERNAL; -- they are compressed already
-- Rows and no counter, which every session with the same image would have to lock.
CREATE TABLE image_uses (
    transcript bigint,
    position integer,
    digest text COLLATE "C" REFERENCES images,
    PRIMARY KEY (transcript, position, digest),
    FOREIGN KEY (transcript, position) REFERENCES messages ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE INDEX ON image_uses (digest);
-- Those that have lost a use, for `purge` to look at.
CREATE TABLE dropped_images (number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, digest text COLLATE "C" NOT NULL);
CREATE FUNCTION note_dropped_image() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO warmturn.dropped_images (digest) VALUES (old.digest);
    RETURN NULL;
END $$;
CREATE TRIGGER use_removed AFTER DELETE ON image_uses FOR EACH ROW EXECUTE FUNCTION note_dropped_image();

UPDATE format SET version = 3;

-- Format 3: holds each image once, and counts the messages that have it.
CREATE TABLE images (digest TEXT PRIMARY KEY, uses INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX unused_images ON images (digest) WHERE uses = 0;
-- Apart, because a change to a row writes all of it again.
CREATE TABLE image_files (digest TEXT PRIMARY KEY REFERENCES images ON DELETE CASCADE, data BLOB NOT NULL);

CREATE TRIGGER images_added AFTER INSERT ON messages WHEN CAST(SUBSTR(new.message, 1, 10) AS TEXT) = '{"images":' BEGIN
    UPDATE images SET uses = uses + 1
    WHERE digest IN (SELECT json_extract(value, '$.digest') FROM json_each(CAST(new.message AS TEXT), '$.images'));
    UPDATE sizes SET bytes = bytes + (
        SELECT SUM(json_extract(value, '$.size')) FROM json_each(CAST(new.message AS TEXT), '$.images')
    ) WHERE number = new.number;
END;

CREATE TRIGGER images_removed AFTER DELETE ON messages WHEN CAST(SUBSTR(old.message, 1, 10) AS TEXT) = '{"images":' BEGIN
    UPDATE images SET uses = uses - 1
    WHERE digest IN (SELECT json_extract(value, '$.digest') FROM json_each(CAST(old.message AS TEXT), '$.images'));
    UPDATE sizes SET bytes = bytes - (
        SELECT SUM(json_extract(value, '$.size')) FROM json_each(CAST(old.message AS TEXT), '$.images')
    ) WHERE number = old.number;
END;

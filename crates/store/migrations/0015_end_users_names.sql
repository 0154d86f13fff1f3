-- A user and each of their end users have names of their own for sandboxes and snapshots.
-- `end_user` is empty for the user's own. SQLite cannot change a constraint, so both tables are made again.

CREATE TEMP TABLE old_snapshots AS SELECT * FROM snapshots;
DROP TABLE snapshots;
CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT,
    spec       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    end_user   TEXT GENERATED ALWAYS AS (COALESCE(json_extract(spec, '$.spec.metadata."dormouse.user"'), '')),
    UNIQUE (owner, end_user, name)
);
INSERT INTO snapshots SELECT * FROM old_snapshots;
DROP TABLE old_snapshots;

-- Dropping `sandboxes` deletes the rows that refer to it, so those are put back too.
CREATE TEMP TABLE old_sandboxes AS SELECT * FROM sandboxes;
CREATE TEMP TABLE old_holds AS SELECT * FROM holds;
CREATE TEMP TABLE old_previews AS SELECT * FROM previews;
CREATE TEMP TABLE old_preview_links AS SELECT * FROM preview_links;
DROP TABLE sandboxes;
CREATE TABLE sandboxes (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT,
    spec       TEXT NOT NULL,
    phase      TEXT NOT NULL,
    failure    TEXT,
    created_at BIGINT NOT NULL,
    end_user   TEXT GENERATED ALWAYS AS (COALESCE(json_extract(spec, '$.metadata."dormouse.user"'), '')),
    UNIQUE (owner, end_user, name)
);
INSERT INTO sandboxes SELECT * FROM old_sandboxes;
INSERT INTO holds SELECT * FROM old_holds;
INSERT INTO previews SELECT * FROM old_previews;
INSERT INTO preview_links SELECT * FROM old_preview_links;
DROP TABLE old_sandboxes;
DROP TABLE old_holds;
DROP TABLE old_previews;
DROP TABLE old_preview_links;

CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT,
    spec       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (owner, name)
);

CREATE TABLE holds (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    sandbox    TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    -- The guest's id of the command that it ends with, if any.
    process    TEXT,
    expires_at BIGINT NOT NULL
);
CREATE INDEX holds_by_sandbox ON holds (sandbox);

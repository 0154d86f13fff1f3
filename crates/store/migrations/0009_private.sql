-- What a user or one of their end users keeps sealed: the vault, browser profiles, grants for sites and notes on them.
CREATE TABLE private_records (
    owner    TEXT NOT NULL REFERENCES users (id),
    -- Empty for the owner's own.
    end_user TEXT NOT NULL,
    kind     TEXT NOT NULL,
    name     TEXT NOT NULL,
    saved_at BIGINT NOT NULL,
    sealed   BLOB NOT NULL,
    PRIMARY KEY (owner, end_user, kind, name)
);
CREATE INDEX private_records_by_name ON private_records (kind, name);

CREATE TABLE devices (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    -- Of its cookie.
    hash       TEXT NOT NULL UNIQUE,
    name       TEXT NOT NULL,
    -- Its push subscription, as JSON.
    push       TEXT,
    created_at BIGINT NOT NULL,
    seen_at    BIGINT NOT NULL
);

ALTER TABLE chats ADD COLUMN title TEXT;
-- The latest thing that was said or asked, as JSON, and the number of the last one that was news to the owner.
ALTER TABLE chats ADD COLUMN latest TEXT;
ALTER TABLE chats ADD COLUMN news_seq BIGINT NOT NULL DEFAULT 0;
-- How far the owner has read, and how far their devices have been told.
ALTER TABLE chats ADD COLUMN read_seq BIGINT NOT NULL DEFAULT 0;
ALTER TABLE chats ADD COLUMN told_seq BIGINT NOT NULL DEFAULT 0;
CREATE INDEX chats_by_sandbox ON chats (sandbox);

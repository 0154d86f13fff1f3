-- The key or device that last gave each chat a message, a schedule or a webhook. It may have been revoked since.
CREATE TABLE chat_senders (
    chat   TEXT PRIMARY KEY REFERENCES chats (id) ON DELETE CASCADE,
    owner  TEXT NOT NULL REFERENCES users (id),
    sender TEXT NOT NULL
);

-- A schedule is paused when its issuer or its visitor is revoked, and its chat is then told once.
-- The visitor is the key or device that was running commands in the chat's sandbox when the schedule was added.
ALTER TABLE triggers ADD COLUMN issuer TEXT;
ALTER TABLE triggers ADD COLUMN visitor TEXT;
ALTER TABLE triggers ADD COLUMN paused BIGINT NOT NULL DEFAULT 0;
ALTER TABLE triggers ADD COLUMN notice_due BIGINT NOT NULL DEFAULT 0;
CREATE INDEX triggers_with_notice_due ON triggers (notice_due) WHERE notice_due = 1;

UPDATE triggers SET issuer = (SELECT MIN(id) FROM keys WHERE keys.owner = triggers.owner) WHERE kind = 'schedule';

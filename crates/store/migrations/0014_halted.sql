-- Set when the owner stops a chat above this one, so that the message's turn reports to nobody.
ALTER TABLE messages ADD COLUMN halted BIGINT NOT NULL DEFAULT 0;

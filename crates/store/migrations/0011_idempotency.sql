-- What became of each request that came with an `Idempotency-Key`.
CREATE TABLE idempotency_records (
    -- A keyed hash of the owner, the end user and the key, so that the key itself is not stored.
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id) ON DELETE CASCADE,
    -- Empty for the owner's own.
    end_user   TEXT NOT NULL,
    -- Sealed, because a response may hold a key or a secret.
    sealed     BLOB NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX idempotency_records_by_owner ON idempotency_records (owner, end_user, created_at);

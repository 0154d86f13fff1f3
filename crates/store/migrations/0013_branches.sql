-- Which chats may push to which branch at a forge. Chats that share a sandbox share their branches.
CREATE TABLE branches (
    -- As `host/owner/name`, in lower case.
    repository TEXT NOT NULL,
    name       TEXT NOT NULL,
    chat       TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
    PRIMARY KEY (repository, name, chat)
);

CREATE INDEX branches_by_chat ON branches (chat);

-- Every repository chat keeps the branch that it was given.
INSERT INTO branches
SELECT lower((spec -> 'checkout' -> 'fence' -> 'git' ->> 'host') || '/' || (spec -> 'checkout' -> 'fence' ->> 'repository')),
       spec -> 'checkout' ->> 'branch',
       id
FROM chats
WHERE spec -> 'checkout' ->> 'branch' IS NOT NULL;

-- It also keeps the branch that its agent has moved to, unless that was given to another chat. Where chats in several
-- sandboxes have moved to one branch, it goes to the sandbox of the oldest.
INSERT INTO branches
WITH moved AS (
    SELECT branches.repository, triggers.spec ->> 'branch' AS name, chats.id AS chat, chats.sandbox, chats.created_at
    FROM branches
    JOIN chats ON chats.id = branches.chat
    JOIN triggers ON triggers.chat = chats.id AND triggers.kind = 'pull'
)
SELECT repository, name, chat
FROM moved
WHERE name LIKE 'dormouse/%'
  AND NOT EXISTS (SELECT 1 FROM branches WHERE branches.repository = moved.repository AND branches.name = moved.name)
  AND sandbox = (
      SELECT rival.sandbox FROM moved AS rival
      WHERE rival.repository = moved.repository AND rival.name = moved.name
      ORDER BY rival.created_at, rival.chat
      LIMIT 1
  );

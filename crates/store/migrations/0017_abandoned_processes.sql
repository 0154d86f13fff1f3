-- Processes that were cancelled while their sandbox could not run, and that are to be ended when it next does.
CREATE TABLE abandoned_processes (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    owner   TEXT NOT NULL REFERENCES users (id),
    -- The guest's id for it.
    process TEXT NOT NULL,
    PRIMARY KEY (sandbox, process)
);

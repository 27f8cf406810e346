-- One row: who may write. `expires` is in milliseconds on the database's clock.
CREATE TABLE leader (
    id BIGINT PRIMARY KEY,
    epoch BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    -- 1 if it took the lead with an older fleet file.
    behind BIGINT NOT NULL
);
INSERT INTO leader VALUES (1, 0, 0, 0);

-- Steering on its way to the leader, and the answer on its way back.
CREATE TABLE commands (
    id TEXT PRIMARY KEY,
    expires BIGINT NOT NULL,
    taken BIGINT NOT NULL,
    body TEXT NOT NULL,
    answer TEXT
);

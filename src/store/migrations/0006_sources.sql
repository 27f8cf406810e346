-- What each release source has listed, and since when.
CREATE TABLE sources (
    id TEXT PRIMARY KEY,
    body TEXT NOT NULL
);

-- What was last seen in each cluster.
CREATE TABLE inventory (
    cluster TEXT PRIMARY KEY,
    body TEXT NOT NULL
);

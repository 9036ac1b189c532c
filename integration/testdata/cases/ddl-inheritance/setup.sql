-- Each table of a hierarchy keeps its own rows, and follows what is done to its parent.
CREATE TABLE parent (id int PRIMARY KEY, v text, n int);
CREATE TABLE child (own int, PRIMARY KEY (id)) INHERITS (parent);
CREATE TABLE grandchild (PRIMARY KEY (id)) INHERITS (child);
INSERT INTO parent VALUES (1, 'p'), (2, 'p');
INSERT INTO child VALUES (1, 'c'), (2, 'c');
INSERT INTO grandchild VALUES (1, 'g');

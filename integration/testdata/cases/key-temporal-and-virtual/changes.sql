UPDATE rates SET rate = rate + 1;
DELETE FROM rates WHERE rate = 2;
UPDATE rates SET during = '[2019-01-01,)';

-- No table changes. From this format on, records have fields and reasons that earlier versions cannot read,
-- so those must refuse the store as newer, and not take it for damaged. Records of format 4 are still read.
SELECT 1;

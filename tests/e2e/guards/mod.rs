//! Guards against accidents: a mistake must upgrade nothing, and a fault must affect only its own cluster.

mod cluster_identity;
mod fleet_file_edits;
mod isolation;
mod kill_switch;
mod orphans;
mod renames;
mod reverts;
mod size_limits;

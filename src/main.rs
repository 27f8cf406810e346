//! The `fleetup` binary.

use std::process::ExitCode;

/// With the system allocator, a third of a probe's time goes into allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    fleetup::cli::main()
}

use std::process::ExitCode;

fn main() -> ExitCode {
    fleetup::cli::main()
}

//! The `kronrl` command.

fn main() -> std::process::ExitCode {
    kronrl::cli::main(std::env::args_os()).into()
}

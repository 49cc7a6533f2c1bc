fn main() -> std::process::ExitCode {
    ringfence_cli::main(std::env::args_os()).into()
}

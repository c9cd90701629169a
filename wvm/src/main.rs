fn main() -> std::process::ExitCode {
    wvm::cli::main()
}

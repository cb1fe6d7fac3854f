fn main() -> std::process::ExitCode {
    lameduck::cli::main()
}

fn main() -> std::process::ExitCode {
    swath::command(swath::Additions::default())
}

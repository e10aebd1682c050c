//! How the process ends.

use std::io::Write;

#[derive(Debug, Clone, Copy)]
pub struct ExitCode(pub u8);

impl ExitCode {
    pub const SUCCESS: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    pub const USAGE: Self = Self(2);

    /// Runs no C destructors. After aws-lc's, a thread that still asks it for randomness would abort the process.
    pub fn exit(self) -> ! {
        // Each line has been written, and its error reported, already.
        let _ = std::io::stdout().flush();
        signal_hook::low_level::exit(self.0.into())
    }
}

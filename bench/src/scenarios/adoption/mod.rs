//! Moving off SPIRE and off cloud keys. SPIRE has neither an import nor a broker.

pub mod exchange;
pub mod import;

use crate::{
    report::{Figures, Finding},
    row::Line,
    system::System,
};

pub fn finding(line: Line, figures: &Figures) -> Finding {
    let floor = figures.get(&(exchange::CRYPTOGRAPHY.name.into(), System::Bonafide));
    Finding::of(line, figures).beside("its cryptography", floor.filter(|_| *line.row == exchange::EXCHANGE))
}

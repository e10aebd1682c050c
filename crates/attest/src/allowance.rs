//! Bounds how often strangers can make the server call a provider.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use bonafide_runtime::strangers::host_of;
use parking_lot::Mutex;
use tonic::Status;

/// Ten attestations a second from one address, and fifty in all.
const COST_TO_ADDRESS: Duration = Duration::from_millis(100);
const COST_TO_ALL: Duration = Duration::from_millis(20);
/// How many seconds' worth may come at once.
const BURST: Duration = Duration::from_secs(5);

/// One for each attestor that calls out.
#[derive(Default)]
pub struct Allowance(Mutex<Debts>);

/// When what has been taken is paid off.
#[derive(Default)]
struct Debts {
    by_address: HashMap<IpAddr, Instant>,
    in_all: Option<Instant>,
}

impl Allowance {
    /// Call it after the checks that need no provider, and before the first that does.
    pub fn take(&self, from: IpAddr) -> Result<(), Status> {
        self.take_at(from, Instant::now())
            .ok_or_else(|| Status::resource_exhausted("too many nodes are attesting at once; try again"))
    }

    fn take_at(&self, from: IpAddr, now: Instant) -> Option<()> {
        let address = host_of(from);
        let charged =
            |debt: Option<Instant>, cost| Some(debt.unwrap_or(now).max(now) + cost).filter(|end| *end <= now + BURST);
        let mut debts = self.0.lock();
        let own = charged(debts.by_address.get(&address).copied(), COST_TO_ADDRESS)?;
        debts.in_all = Some(charged(debts.in_all, COST_TO_ALL)?);
        debts.by_address.retain(|_, end| *end > now);
        debts.by_address.insert(address, own);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_gets_its_share_and_all_together_get_no_more_than_the_whole() {
        let (allowance, start) = (Allowance::default(), Instant::now());
        let granted = |host: u8, at| (0..1000).filter_map(|_| allowance.take_at([192, 0, 2, host].into(), at)).count();
        assert_eq!([1, 2, 3, 4, 5, 6].map(|host| granted(host, start)), [50, 50, 50, 50, 50, 0]);
        assert_eq!(granted(1, start + Duration::from_secs(1)), 10);
        assert_eq!([7, 8].map(|host| granted(host, start + Duration::from_secs(1))), [40, 0]);
    }
}

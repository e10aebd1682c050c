//! Keeps callers that have proved nothing from using up a listener's connections, or each other's.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

/// How many costly answers one address may have under way.
const TURNS_PER_ADDRESS: usize = 2;

#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub per_address: usize,
    pub in_all: usize,
}

impl Room {
    /// At a receiver that has `open` of its `most` connections. Strangers get three quarters, up to `at_most`, and when
    /// no connection is left, a newcomer can still take a stranger's.
    ///
    /// One address may fill the room, since it may be a load balancer's. It then makes way for any other.
    pub fn at_receiver(open: usize, most: usize, at_most: usize) -> Self {
        let share = at_most.min(most - most / 4);
        Self { per_address: share, in_all: if open < most { share } else { 0 } }
    }
}

#[derive(Default, Clone)]
pub struct Strangers(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    by_address: HashMap<IpAddr, Address>,
    by_count: BTreeSet<(usize, IpAddr)>,
    in_all: usize,
    last_number: u64,
}

struct Address {
    /// Oldest first.
    connections: BTreeMap<u64, oneshot::Sender<()>>,
    turns: Arc<Semaphore>,
}

/// One counted connection. Drop it when the connection ends, or has proved whose it is.
pub struct Stranger {
    strangers: Strangers,
    address: IpAddr,
    number: u64,
    turns: Arc<Semaphore>,
}

/// Tells a connection that it has lost its place, and must close.
pub struct Eviction(oneshot::Receiver<()>);

impl Eviction {
    /// Never, once its [`Stranger`] has been dropped.
    pub async fn comes(self) {
        if self.0.await.is_err() {
            std::future::pending().await
        }
    }
}

impl Stranger {
    /// Shared by its address's connections. One that doesn't read its answers can then tie up only these.
    pub fn turns(&self) -> &Arc<Semaphore> {
        &self.turns
    }
}

/// What an address counts as. One host usually has a whole /64.
pub fn host_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

impl Strangers {
    /// In a full room, the address that has most gives up its oldest connection. `None` if none has more than this one
    /// would have, or this one has its share.
    pub fn admit(&self, address: IpAddr, room: Room) -> Option<(Stranger, Eviction)> {
        let address = host_of(address);
        let mut counts = self.0.lock();
        let count = counts.by_address.get(&address).map_or(0, |held| held.connections.len());
        if count >= room.per_address {
            return None;
        }
        if counts.in_all >= room.in_all {
            let (_, heaviest) = *counts.by_count.last().filter(|(most, _)| *most > count + 1)?;
            let oldest = *counts.by_address.get(&heaviest)?.connections.keys().next()?;
            let _may_have_ended = counts.remove(heaviest, oldest)?.send(());
        }
        counts.by_count.remove(&(count, address));
        counts.by_count.insert((count + 1, address));
        counts.in_all += 1;
        counts.last_number += 1;
        let (number, (evict, eviction)) = (counts.last_number, oneshot::channel());
        let new = || Address { connections: BTreeMap::new(), turns: Arc::new(Semaphore::new(TURNS_PER_ADDRESS)) };
        let held = counts.by_address.entry(address).or_insert_with(new);
        held.connections.insert(number, evict);
        Some((Stranger { strangers: self.clone(), address, number, turns: held.turns.clone() }, Eviction(eviction)))
    }
}

impl Counts {
    fn remove(&mut self, address: IpAddr, number: u64) -> Option<oneshot::Sender<()>> {
        let connections = &mut self.by_address.get_mut(&address)?.connections;
        let (evict, left) = (connections.remove(&number)?, connections.len());
        self.in_all -= 1;
        self.by_count.remove(&(left + 1, address));
        if left == 0 {
            self.by_address.remove(&address);
        } else {
            self.by_count.insert((left, address));
        }
        Some(evict)
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.strangers.0.lock().remove(self.address, self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const ROOM: Room = Room { per_address: 3, in_all: 4 };

    #[test]
    fn one_address_has_its_share_and_takes_nobody_elses() {
        let strangers = Strangers::default();
        let admit = |address: &str| strangers.admit(address.parse().unwrap(), ROOM);
        let mut held: Vec<_> = (0..ROOM.per_address).map(|_| admit("2001:db8::1").unwrap()).collect();
        assert!(admit("2001:db8::2").is_none());
        assert!(admit("192.0.2.1").is_some());
        held.pop();
        assert!(admit("2001:db8::1").is_some());
    }

    #[test]
    fn in_a_full_room_the_address_with_most_gives_up_its_oldest() {
        let strangers = Strangers::default();
        let admit = |host: u8| strangers.admit([192, 0, 2, host].into(), ROOM);
        let mut held: Vec<_> = [1, 2, 2, 2, 3].into_iter().map(|host| admit(host).unwrap()).collect();
        assert!(admit(2).is_none() && admit(3).is_none());
        held.push(admit(4).unwrap());
        assert!(admit(5).is_none());
        let evicted: Vec<_> = held
            .into_iter()
            .map(|(stranger, eviction)| {
                drop(stranger);
                eviction.comes().now_or_never().is_some()
            })
            .collect();
        assert_eq!(evicted, [false, true, true, false, false, false]);
        let counts = strangers.0.lock();
        assert_eq!((counts.in_all, counts.by_address.len(), counts.by_count.len()), (0, 0, 0));
    }
}

//! `bonafide.v1.Rotator`.

use bonafide_ca::rotation::{Kind, Moment};
use bonafide_proto::{
    convert::Invalid,
    v1::{self, rotator_server::Rotator},
};
use bonafide_tls::clock;
use tonic::{Code, Request};

use super::{Api, Reply, reply};
use crate::{
    access::Caller,
    roles::Role,
    rotation::{KeyRing, Order, PURPOSES, ring_of},
};

/// A step of a running rotation may be written while the new key is being made.
const ATTEMPTS: usize = 4;

#[tonic::async_trait]
impl Rotator for Api {
    async fn rotate(&self, request: Request<v1::RotateRequest>) -> Reply<v1::KeyStatus> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let purpose = PURPOSES.into_iter().find(|purpose| purpose.name() == request.purpose);
        let purpose = purpose.ok_or_else(|| Invalid::new("key", "it is x509, jwt, continuity, broker or audit"))?;
        let kind = if request.emergency { Kind::Emergency } else { Kind::Planned };
        let order = Order { purpose, kind, notice: self.settings.schedule.planned_notice(purpose) };
        // A lock may have been released through another replica a moment ago.
        self.log.catch_up().await?;
        if request.dry_run {
            let keys = {
                let state = self.log.state();
                let ring = order.try_on(&state, Moment { revision: state.revision, unix: clock::now().unix() })?;
                KeyRing { ring, ..(**ring_of(&state, purpose)?).clone() }
            };
            return reply(self.describe_key(&keys));
        }
        for attempt in 1.. {
            match self.start_rotation(actor.clone(), order).await {
                Err(status) if status.code() == Code::Aborted && attempt < ATTEMPTS => {}
                outcome => {
                    outcome?;
                    break;
                }
            }
        }
        reply(self.key_status(purpose)?)
    }

    async fn get_rotations(&self, request: Request<v1::GetRotationsRequest>) -> Reply<v1::Rotations> {
        let mut status = self.rotation_status()?;
        if !Caller::of(&request)?.rights().has_whole(Role::Viewer) {
            let waits = status.keys.iter_mut().flat_map(|key| &mut key.rotation).flat_map(|one| &mut one.waits);
            for wait in waits.filter(|wait| wait.what.contains("spiffe://")) {
                wait.what = "nodes, whose names only a viewer without limits is shown".into();
            }
        }
        reply(status)
    }

    async fn hold_maintenance(&self, request: Request<v1::Maintenance>) -> Reply<v1::MaintenanceResponse> {
        self.hold_lease(Caller::of(&request)?.admin()?, request.into_inner()).await?;
        reply(v1::MaintenanceResponse {})
    }

    async fn end_maintenance(&self, request: Request<v1::Maintenance>) -> Reply<v1::MaintenanceResponse> {
        self.end_lease(Caller::of(&request)?.admin()?, request.get_ref()).await?;
        reply(v1::MaintenanceResponse {})
    }
}

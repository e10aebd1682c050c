//! Asking how a rotation stands, again and again, and across a server's restart.

use std::time::Duration;

use bonafide_proto::channel::Channel;

use super::admin::ServerArgs;

const FIRST_PAUSE: Duration = Duration::from_millis(20);

pub struct RotationPoll {
    pause: Duration,
    longest_pause: Duration,
    /// Whether the last call failed. The caller clears it.
    pub is_away: bool,
}

impl RotationPoll {
    pub fn new(longest_pause: Duration) -> Self {
        Self { pause: FIRST_PAUSE, longest_pause, is_away: false }
    }

    /// After news, more is likely to follow soon.
    pub fn hurry(&mut self) {
        self.pause = FIRST_PAUSE;
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.pause).await;
        self.pause = self.pause.mul_f64(1.2).min(self.longest_pause);
    }

    /// After a call that failed.
    pub async fn reconnect(&mut self, server: &ServerArgs) -> Option<Channel> {
        let was_away = std::mem::replace(&mut self.is_away, true);
        let channel = server.connect().await.ok();
        if channel.is_none() && !was_away {
            eprintln!("the server is away; the rotation goes on when it is back");
        }
        channel
    }
}

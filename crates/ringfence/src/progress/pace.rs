//! How a thread passes the time while peers are late.

use std::time::Duration;

use ringfence_host::now;

/// How often a blocked thread looks for dead peers, timeouts and interrupts.
pub const TICK: Duration = Duration::from_millis(20);

pub enum Idle {
    /// Poll again at once.
    Eager,
    /// Poll with a look at the peers' health, then sleep if nothing has moved.
    Inspect(Duration),
    Sleep(Duration),
}

pub struct Pace {
    /// How long to stay awake after the last progress, as waking costs tens of microseconds.
    awake: Duration,
    blocked_since: Option<Duration>,
    next_inspection: Duration,
}

impl Pace {
    pub fn new(awake: Duration) -> Self {
        Self { awake, blocked_since: None, next_inspection: Duration::ZERO }
    }

    pub fn moved(&mut self) {
        self.blocked_since = None;
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked_since.is_some()
    }

    /// How long nothing has moved.
    pub fn blocked_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.blocked_since.unwrap_or(now))
    }

    pub fn blocked(&mut self) -> Idle {
        let now = now();
        self.blocked_since.get_or_insert(now);
        if self.blocked_for(now) < self.awake {
            Idle::Eager
        } else if now >= self.next_inspection {
            self.next_inspection = now + TICK;
            Idle::Inspect(now)
        } else {
            Idle::Sleep(self.next_inspection - now)
        }
    }
}

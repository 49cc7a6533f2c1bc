//! Holds a collective in its place in the order until its data have come from the GPU.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringfence_host::{Collectives, Group, Prepared, Progress, Stall, now};

use crate::progress::lock;
use crate::raw::Request;
use crate::{Error, ErrorKind, Result};

/// The tags of the collectives that must not begin yet. Collectives have no other use for a tag.
pub type Shut = Arc<Mutex<HashSet<u64>>>;

pub struct Gate {
    pub inner: Box<dyn Collectives>,
    pub shut: Shut,
    pub rank: usize,
    pub group: Arc<Group>,
    /// The call that waits here, and since when.
    pub held: Option<(Prepared, Duration)>,
}

impl Collectives for Gate {
    fn begin(&mut self, request: &Request, prepared: &Prepared) -> Result<()> {
        if request.tag == 0 {
            return self.inner.begin(request, prepared);
        }
        self.held = Some((prepared.clone(), now()));
        Ok(())
    }

    unsafe fn poll(&mut self, request: &Request, spins: u32) -> Result<Progress> {
        if let Some((prepared, _)) = self.held.take_if(|_| !lock(&self.shut).contains(&request.tag))
        {
            return self.inner.begin(request, &prepared).map(|()| Progress::Moved);
        }
        match &self.held {
            // SAFETY: the caller's promises are passed on unchanged.
            None => unsafe { self.inner.poll(request, spins) },
            Some((Prepared { call, .. }, since)) => {
                match self.group.timeout().filter(|&limit| now() - *since >= limit) {
                    Some(limit) => {
                        let own = &self.group.members()[self.group.rank()];
                        let text = format!(
                            "{call} timed out after {limit:.1?}: the stream of {own} had not reached it"
                        );
                        Err(Error::new(ErrorKind::Timeout, [self.rank], text))
                    }
                    None => Ok(Progress::Blocked),
                }
            }
        }
    }

    fn stall(&self) -> Stall {
        match &self.held {
            None => self.inner.stall(),
            Some((Prepared { call, .. }, _)) => Stall {
                ranks: vec![self.rank],
                any: false,
                call: call.to_string(),
                step: "reached it on its stream",
            },
        }
    }

    fn algorithm(&self, request: &Request, prepared: &Prepared) -> String {
        self.inner.algorithm(request, prepared)
    }
}

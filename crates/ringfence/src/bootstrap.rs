//! From an id and a rank to the transport that carries a communicator's calls.

use std::fmt;
use std::sync::Arc;

use ringfence_host::{
    Application, Channel, Collectives, Executor, Group, Mailbox, Messages, Patience, Peers, Rings,
    Token,
};

use crate::environment::parse;
use crate::{Error, ErrorKind, Result};

/// Names a communicator and admits ranks to it. One process makes it and hands it to the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    pub(crate) token: Token,
}

impl UniqueId {
    const MAGIC: &[u8; 16] = b"ringfence id v1\0";

    /// A fresh, random id.
    pub fn new() -> Result<Self> {
        Ok(Self { token: Token::random()? })
    }

    /// The id as bytes, to send to the other ranks. Whoever has them can join.
    pub fn to_bytes(&self) -> [u8; 128] {
        let Token { name, secret: [low, high] } = self.token;
        let fields =
            [Self::MAGIC.as_slice(), [name, low, high].map(u64::to_le_bytes).as_flattened()]
                .concat();
        std::array::from_fn(|index| fields.get(index).copied().unwrap_or(0))
    }

    /// The id that [`UniqueId::to_bytes`] gave these bytes for.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(Self::MAGIC).map(|fields| fields.as_chunks().0) {
            Some(&[name, low, high, ..]) if bytes.len() == 128 => Ok(Self {
                token: Token {
                    name: u64::from_le_bytes(name),
                    secret: [low, high].map(u64::from_le_bytes),
                },
            }),
            _ => Err(Error::new(
                ErrorKind::InvalidArgument,
                [],
                "the unique id was not made by this version of ringfence",
            )),
        }
    }

    /// The id of a further communicator, on which holders of this one agree without talking.
    pub(crate) fn derive(&self, salt: &[u64]) -> Self {
        Self { token: self.token.derive(salt) }
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({:016x})", self.token.name)
    }
}

pub(crate) struct Transport {
    /// The ranks with which this one shares memory.
    pub group: Arc<Group>,
    pub peers: Arc<dyn Peers>,
    pub collectives: Box<dyn Collectives>,
    pub messages: Box<dyn Messages>,
}

pub(crate) fn connect(
    id: &UniqueId,
    mut application: Application,
    patience: &Patience<'_>,
) -> Result<Transport> {
    let forced = parse("RINGFENCE_TRANSPORT", "`auto` or `shm`", |name| {
        matches!(name, "auto" | "shm").then_some(())
    });
    application.trouble = application.trouble.or(forced.err());
    let group = Arc::new(ringfence_host::join(&id.token, &application, patience)?);
    tracing::info!("rank {} of {} uses the shm transport", group.rank(), group.size());
    // SAFETY: the group is new, so it has no other executor and no other rings.
    let (executor, rings) =
        unsafe { (Executor::new(group.clone()), Rings::new(group.clone(), Channel::Messages)) };
    let messages = Box::new(Mailbox::new(rings, group.clone()));
    Ok(Transport { peers: group.clone(), group, collectives: Box::new(executor), messages })
}

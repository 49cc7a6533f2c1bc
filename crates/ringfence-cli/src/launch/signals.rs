//! Signals as a queue that a loop can wait on.

use std::io::{self, PipeReader, Read};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Instant;
use std::{mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::Signal;

const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
const OTHERS: [Signal; 3] = [Signal::CHILD, Signal::USR1, Signal::USR2];

static WRITE_END: AtomicI32 = AtomicI32::new(-1);

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: Signal,
    /// The terminal sent it, and so to every rank as well.
    from_terminal: bool,
}

impl Caught {
    pub fn ends_job(self) -> bool {
        ENDING.contains(&self.signal)
    }

    /// The signal, if the ranks should get it and have not.
    pub fn to_pass_on(self) -> Option<Signal> {
        (self.signal != Signal::CHILD && !self.from_terminal).then_some(self.signal)
    }
}

pub struct Signals(PipeReader);

impl Signals {
    /// Catches the signals that matter to a launcher, but for those that it was told to ignore.
    pub fn catch() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        WRITE_END.store(writer.into_raw_fd(), Relaxed);
        for signal in ENDING.into_iter().chain(OTHERS) {
            // SAFETY: all zeroes is a valid `sigaction`, and `queue` is async-signal-safe.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal.as_raw(), ptr::null(), &mut action);
                if action.sa_sigaction != libc::SIG_IGN || signal == Signal::CHILD {
                    action.sa_sigaction = queue as *const () as usize;
                    action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                    libc::sigaction(signal.as_raw(), &action, ptr::null_mut());
                }
            }
        }
        Ok(Self(reader))
    }

    /// The next signal, or `None` once `deadline` has passed.
    pub fn next(&mut self, deadline: Option<Instant>) -> io::Result<Option<Caught>> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], left.as_ref()) {
                Ok(0) => return Ok(None),
                Ok(_) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let mut record = [0; 2];
        self.0.read_exact(&mut record)?;
        let signal = Signal::from_named_raw(record[0].into()).unwrap_or(Signal::CHILD);
        Ok(Some(Caught { signal, from_terminal: record[1] != 0 }))
    }

    /// Stops catching the signals that end a job, and returns one that is still queued.
    pub fn release(&mut self) -> Option<Signal> {
        for signal in ENDING.map(Signal::as_raw) {
            // SAFETY: restoring the default action, or ignoring a signal, has no precondition.
            unsafe {
                if libc::signal(signal, libc::SIG_DFL) == libc::SIG_IGN {
                    libc::signal(signal, libc::SIG_IGN);
                }
            }
        }
        let mut queued = std::iter::from_fn(|| self.next(Some(Instant::now())).ok()?);
        queued.find(|caught| caught.ends_job()).map(|caught| caught.signal)
    }
}

extern "C" fn queue(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `info`, `write` is async-signal-safe, and the thread's
    // errno is put back.
    unsafe {
        // A terminal that hangs up signals only the leader of its session.
        let from_terminal = (*info).si_code == libc::SI_KERNEL && signal != libc::SIGHUP;
        let record = [signal as u8, from_terminal.into()];
        let errno = *libc::__errno_location();
        libc::write(WRITE_END.load(Relaxed), record.as_ptr().cast(), record.len());
        *libc::__errno_location() = errno;
    }
}

/// Ends this process as `signal` would have, so that a shell knows to stop its script.
pub fn die_of(signal: Signal) -> ! {
    // SAFETY: restoring the default action has no precondition.
    unsafe {
        libc::signal(signal.as_raw(), libc::SIG_DFL);
        libc::raise(signal.as_raw());
    }
    std::process::exit(128 + signal.as_raw())
}

//! What one client can take: bytes, time and connections.
//!
//! The server's own timeout covers only a connection's first request head, and past its own limit new connections wait.
//! So connections are closed here: after a time with no request, and to make room for a new one.

use std::{
    any::Any,
    net::{Shutdown, TcpStream},
    os::fd::AsFd,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::{
    Error, HttpRequest,
    dev::Extensions,
    http::StatusCode,
    rt::net,
    web::{Bytes, Payload},
};
use tokio::time::{sleep, timeout};

use super::problem;

/// Each further one takes the place of the one that has been idle for longest.
const KEPT_CONNECTIONS: usize = 192;
/// With those that are being answered, or are in their TLS handshake.
pub const MAX_CONNECTIONS: usize = 4096;
const MAX_BODY: usize = 64 << 10;
const BODY_DEADLINE: Duration = Duration::from_secs(5);

/// Longer than any answer takes, and than a stream is silent.
const MAX_IDLE: Duration = Duration::from_secs(30);
const CLOSE_IDLE_EVERY: Duration = Duration::from_secs(1);

/// The server's open connections.
#[derive(Default)]
pub struct Connections(Mutex<Vec<Weak<Connection>>>);

struct Connection {
    socket: TcpStream,
    active_at: Mutex<Instant>,
    /// How many of its requests are being answered.
    requests: AtomicUsize,
}

/// While it lasts, its connection does not have to make room.
pub struct Answering(Arc<Connection>);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Connections {
    pub fn add(&self, connection: &dyn Any, data: &mut Extensions) {
        let secure = || Some(connection.downcast_ref::<TlsStream<net::TcpStream>>()?.get_ref().0);
        let socket = connection.downcast_ref::<net::TcpStream>().or_else(secure);
        let Some(socket) = socket.and_then(|socket| socket.as_fd().try_clone_to_owned().ok()) else { return };
        let new = Arc::new(Connection {
            socket: socket.into(),
            active_at: Mutex::new(Instant::now()),
            requests: AtomicUsize::new(0),
        });
        let mut all = locked(&self.0);
        all.retain(|connection| connection.strong_count() > 0);
        if all.len() >= KEPT_CONNECTIONS {
            let open = all.iter().enumerate().filter_map(|(index, connection)| Some((index, connection.upgrade()?)));
            let idle = open.filter(|(_, connection)| connection.requests.load(Ordering::Relaxed) == 0);
            if let Some((index, oldest)) = idle.min_by_key(|(_, connection)| *locked(&connection.active_at)) {
                oldest.socket.shutdown(Shutdown::Both).ok();
                all.swap_remove(index);
            }
        }
        all.push(Arc::downgrade(&new));
        data.insert(new);
    }

    /// Ends when the server has.
    pub async fn close_idle(connections: Weak<Self>) {
        while let Some(connections) = connections.upgrade() {
            for connection in locked(&connections.0).iter().filter_map(Weak::upgrade) {
                if locked(&connection.active_at).elapsed() >= MAX_IDLE {
                    connection.socket.shutdown(Shutdown::Both).ok();
                }
            }
            drop(connections);
            sleep(CLOSE_IDLE_EVERY).await;
        }
    }
}

impl Answering {
    pub fn of(request: &HttpRequest) -> Option<Self> {
        let answering = Self(request.conn_data::<Arc<Connection>>()?.clone());
        answering.0.requests.fetch_add(1, Ordering::Relaxed);
        answering.note_activity();
        Some(answering)
    }

    pub fn note_activity(&self) {
        *locked(&self.0.active_at) = Instant::now();
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.note_activity();
        self.0.requests.fetch_sub(1, Ordering::Relaxed);
    }
}

pub async fn body(payload: Payload) -> Result<Bytes, Error> {
    let read = timeout(BODY_DEADLINE, payload.to_bytes_limited(MAX_BODY)).await;
    read.map_err(|_| problem(StatusCode::REQUEST_TIMEOUT, format!("the body did not come within {BODY_DEADLINE:?}")))?
        .map_err(|_| problem(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} KiB", MAX_BODY >> 10)))?
}

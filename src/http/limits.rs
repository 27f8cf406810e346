//! Limits on the bytes, time and connections that HTTP clients can use.
//!
//! actix's own timeout covers only the head of a connection's first request, and at its connection limit new clients
//! just wait. So this module closes a connection when it has been idle for too long, or to make room for a new one.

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

use super::error::json_error;

/// Beyond this many connections, each new connection closes the one that has been idle the longest.
const MAX_KEPT_CONNECTIONS: usize = 192;
/// The hard limit, which includes connections that are being answered or are in their TLS handshake.
pub const MAX_CONNECTIONS: usize = 4096;
const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

/// Longer than any response takes, and longer than the heartbeat interval of an event stream.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The server's open connections.
#[derive(Default)]
pub struct OpenConnections(Mutex<Vec<Weak<ClientConnection>>>);

struct ClientConnection {
    socket: TcpStream,
    last_active_at: Mutex<Instant>,
    /// How many requests on this connection are being answered.
    active_requests: AtomicUsize,
}

/// Marks a request as being answered. Its connection is not closed to make room until this guard is dropped.
pub struct ActiveRequest(Arc<ClientConnection>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl OpenConnections {
    /// Tracks a new connection, and closes the longest idle connection if there are too many.
    pub fn add(&self, connection: &dyn Any, data: &mut Extensions) {
        let tls_socket = || Some(connection.downcast_ref::<TlsStream<net::TcpStream>>()?.get_ref().0);
        let socket = connection.downcast_ref::<net::TcpStream>().or_else(tls_socket);
        let Some(socket) = socket.and_then(|socket| socket.as_fd().try_clone_to_owned().ok()) else { return };
        let client = Arc::new(ClientConnection {
            socket: socket.into(),
            last_active_at: Mutex::new(Instant::now()),
            active_requests: AtomicUsize::new(0),
        });
        let mut open_connections = lock(&self.0);
        open_connections.retain(|connection| connection.strong_count() > 0);
        if open_connections.len() >= MAX_KEPT_CONNECTIONS {
            let open = open_connections
                .iter()
                .enumerate()
                .filter_map(|(index, connection)| Some((index, connection.upgrade()?)));
            let idle = open.filter(|(_, connection)| connection.active_requests.load(Ordering::Relaxed) == 0);
            if let Some((index, oldest)) = idle.min_by_key(|(_, connection)| *lock(&connection.last_active_at)) {
                oldest.socket.shutdown(Shutdown::Both).ok();
                open_connections.swap_remove(index);
            }
        }
        open_connections.push(Arc::downgrade(&client));
        data.insert(client);
    }

    /// Closes idle connections periodically, until the server has stopped.
    pub async fn close_idle(connections: Weak<Self>) {
        while let Some(connections) = connections.upgrade() {
            for connection in lock(&connections.0).iter().filter_map(Weak::upgrade) {
                if lock(&connection.last_active_at).elapsed() >= IDLE_TIMEOUT {
                    connection.socket.shutdown(Shutdown::Both).ok();
                }
            }
            drop(connections);
            sleep(IDLE_CHECK_INTERVAL).await;
        }
    }
}

impl ActiveRequest {
    pub fn begin(request: &HttpRequest) -> Option<Self> {
        let active = Self(request.conn_data::<Arc<ClientConnection>>()?.clone());
        active.0.active_requests.fetch_add(1, Ordering::Relaxed);
        active.record_activity();
        Some(active)
    }

    pub fn record_activity(&self) {
        *lock(&self.0.last_active_at) = Instant::now();
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.record_activity();
        self.0.active_requests.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Reads a request's body, within the limits on size and time.
pub async fn read_body(payload: Payload) -> Result<Bytes, Error> {
    read_body_up_to(payload, MAX_BODY_BYTES).await
}

pub async fn read_body_up_to(payload: Payload, max_bytes: usize) -> Result<Bytes, Error> {
    match timeout(BODY_TIMEOUT, payload.to_bytes_limited(max_bytes)).await {
        Ok(Ok(body)) => body,
        Ok(Err(_)) => {
            Err(json_error(StatusCode::PAYLOAD_TOO_LARGE, format!("the request body is over {} KiB", max_bytes >> 10)))
        }
        Err(_) => Err(json_error(
            StatusCode::REQUEST_TIMEOUT,
            format!("the request body did not arrive within {BODY_TIMEOUT:?}"),
        )),
    }
}

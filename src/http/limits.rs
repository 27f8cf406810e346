//! What one client can take: bytes, time and connections.
//!
//! The server's own timeout covers only a connection's first request head. So each connection is on a leash, which only
//! a new request, or a part of a stream that was read, lengthens.

use std::{
    any::Any,
    net::{Shutdown, TcpStream},
    os::fd::AsFd,
    time::Duration,
};

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::{
    Error, HttpRequest,
    dev::Extensions,
    http::StatusCode,
    rt::{self, net},
    web::{Bytes, Payload},
};
use tokio::{sync::watch, time::timeout};

use super::problem;

pub const MAX_CONNECTIONS: usize = 192;
const MAX_BODY: usize = 64 << 10;
const BODY_DEADLINE: Duration = Duration::from_secs(5);

/// Longer than any answer takes, and than a stream is silent.
const SLACK: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Leash(watch::Sender<()>);

impl Leash {
    pub fn attach(connection: &dyn Any, data: &mut Extensions) {
        let secure = || Some(connection.downcast_ref::<TlsStream<net::TcpStream>>()?.get_ref().0);
        let socket = connection.downcast_ref::<net::TcpStream>().or_else(secure);
        let Some(socket) = socket.and_then(|socket| socket.as_fd().try_clone_to_owned().ok()) else { return };
        let (leash, mut tugs) = watch::channel(());
        data.insert(Self(leash));
        rt::spawn(async move {
            // It also ends when the connection does, and drops the leash.
            while let Ok(Ok(())) = timeout(SLACK, tugs.changed()).await {}
            TcpStream::from(socket).shutdown(Shutdown::Both).ok();
        });
    }

    pub fn of(request: &HttpRequest) -> Option<Self> {
        request.conn_data().cloned()
    }

    pub fn lengthen(&self) {
        self.0.send_replace(());
    }
}

pub async fn body(payload: Payload) -> Result<Bytes, Error> {
    let read = timeout(BODY_DEADLINE, payload.to_bytes_limited(MAX_BODY)).await;
    read.map_err(|_| problem(StatusCode::REQUEST_TIMEOUT, format!("the body did not come within {BODY_DEADLINE:?}")))?
        .map_err(|_| problem(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} KiB", MAX_BODY >> 10)))?
}

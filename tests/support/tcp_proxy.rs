//! A TCP proxy to a server on this machine, with which a test can imitate a network partition or a distant server.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

use super::Task;

/// Forwards connections from `port` to an upstream port on loopback.
pub struct TcpProxy {
    pub port: u16,
    partitioned: watch::Sender<bool>,
    delay: watch::Sender<Duration>,
    _server: Task,
}

/// Forwards one direction of a connection until it is closed.
async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, delay: &watch::Receiver<Duration>) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return to.shutdown().await;
        }
        let delay = *delay.borrow();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        to.write_all(&buffer[..length]).await?;
    }
}

impl TcpProxy {
    pub async fn start(upstream: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let partitioned = watch::Sender::new(false);
        let port = listener.local_addr().unwrap().port();
        let state = partitioned.subscribe();
        let delay = watch::Sender::default();
        let delays = delay.subscribe();
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let mut state = state.clone();
                let delay = delays.clone();
                connections.spawn(async move {
                    let mut server_socket = TcpStream::connect(("127.0.0.1", upstream)).await.unwrap();
                    client.set_nodelay(true).unwrap();
                    server_socket.set_nodelay(true).unwrap();
                    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server_socket.split());
                    let both = futures::future::try_join(
                        copy(from_client, to_server, &delay),
                        copy(from_server, to_client, &delay),
                    );
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|partitioned| *partitioned) => {}
                        _ = both => return,
                    }
                    state.wait_for(|partitioned| !*partitioned).await.ok();
                });
            }
        });
        Self { port, partitioned, delay, _server: server }
    }

    /// Delays the data in each direction.
    pub fn set_delay(&self, delay: Duration) {
        self.delay.send_replace(delay);
    }

    /// During a partition no data gets through, and neither end is told. When the partition ends, the connections that
    /// were open are closed.
    pub fn set_partitioned(&self, partitioned: bool) {
        self.partitioned.send_replace(partitioned);
    }
}

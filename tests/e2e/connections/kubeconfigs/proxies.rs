//! A proxy that connects to one port on loopback, whatever destination the client asks for.

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::support::Task;

/// Starts a proxy for HTTP CONNECT and SOCKS5 that accepts only the user `me` with the password `p@ss`. Returns its
/// address.
pub async fn start(port: u16) -> (String, Task) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let task = Task::spawn(async move {
        let mut tunnels = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            tunnels.spawn(async move {
                let mut client = BufReader::new(socket);
                let is_socks = client.fill_buf().await.ok()?.first() == Some(&5);
                if is_socks {
                    socks_handshake(&mut client).await?
                } else {
                    http_handshake(&mut client).await?
                }
                copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", port)).await.ok()?).await.ok()
            });
        }
    });
    (address, task)
}

async fn http_handshake(client: &mut BufReader<TcpStream>) -> Option<()> {
    let mut head = String::new();
    while client.read_line(&mut head).await.ok()? > 2 {}
    let is_known = head.starts_with("CONNECT ") && head.contains("Basic bWU6cEBzcw==");
    client.write_all(if is_known { b"HTTP/1.1 200 OK\r\n\r\n" } else { b"HTTP/1.1 407 No\r\n\r\n" }).await.ok()?;
    is_known.then_some(())
}

/// Reads `length` bytes. With no `length`, reads the length from the first byte.
async fn read_field(client: &mut BufReader<TcpStream>, length: Option<u8>) -> Option<Vec<u8>> {
    let length = match length {
        Some(length) => length,
        None => client.read_u8().await.ok()?,
    };
    let mut bytes = vec![0; length.into()];
    client.read_exact(&mut bytes).await.ok().map(|_| bytes)
}

async fn socks_handshake(client: &mut BufReader<TcpStream>) -> Option<()> {
    read_field(client, Some(1)).await?;
    read_field(client, None).await.filter(|methods| methods.contains(&2))?;
    client.write_all(&[5, 2]).await.ok()?;
    read_field(client, Some(1)).await?;
    read_field(client, None).await.filter(|user| user == b"me")?;
    read_field(client, None).await.filter(|password| password == b"p@ss")?;
    client.write_all(&[1, 0]).await.ok()?;
    let is_ip = read_field(client, Some(4)).await?[3] == 1;
    read_field(client, is_ip.then_some(4)).await?;
    read_field(client, Some(2)).await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.ok()
}

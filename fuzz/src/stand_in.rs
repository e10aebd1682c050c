//! A loopback server, for parsers that only an HTTP answer can reach.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{LazyLock, Mutex},
    thread,
};

static ANSWER: Mutex<Vec<u8>> = Mutex::new(Vec::new());

static ADDRESS: LazyLock<SocketAddr> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    // A client may hang up on an answer that it doesn't like.
    thread::spawn(move || listener.incoming().for_each(|stream| drop(stream.and_then(serve))));
    address
});

pub fn url() -> String {
    format!("http://{}", *ADDRESS)
}

/// From now on each request gets these bytes, and its connection is closed.
pub fn answer_with(bytes: Vec<u8>) {
    *ANSWER.lock().unwrap() = bytes;
}

pub fn response(status: u16, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.read_exact(&mut vec![0; length.unwrap_or(0)])?;
    let answer = ANSWER.lock().unwrap().clone();
    stream.write_all(&answer)
}

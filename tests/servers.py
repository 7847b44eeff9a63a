"""A local stand-in for a provider, which speaks five wire formats and can misbehave on demand."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dspy

KEY = "sk-test-0a1b2c3d4e5f"

# The `dspy.LM` arguments for each format; "{}" stands for the server's address.
PROVIDERS = {
    "openai chat": {"model": "openai/gpt-4o-mini", "model_type": "chat", "api_base": "{}/v1"},
    "openai responses": {"model": "openai/gpt-4o-mini", "api_base": "{}/v1"},
    "vllm": {"model": "hosted_vllm/tiny", "api_base": "{}/v1"},
    "anthropic": {"model": "anthropic/claude-haiku-4-5", "api_base": "{}"},
    "gemini": {"model": "gemini/gemini-2.5-flash", "api_base": "{}"},
    "ollama": {"model": "ollama_chat/tiny", "api_base": "{}"},
}


@dataclass
class Call:
    """A request: the text of each user turn (the last is the problem), and the whole body."""

    turns: list
    body: dict
    number: int

    @property
    def temperature(self):
        settings = self.body.get("generationConfig") or self.body.get("options") or self.body
        return settings.get("temperature")


@dataclass
class Fault:
    """What a reply function returns in place of text: an HTTP status, or "drop", "hang" or "garbage"."""

    kind: int | str
    message: str = "try later"
    retry_after: float | None = None
    code: str | None = None


@dataclass
class Reply:
    text: str
    finish: str = "stop"


class Server:
    """`with Server(reply) as server:` serves `reply(call)`, which returns text, a `Reply` or a `Fault`."""

    def __init__(self, reply):
        self.reply, self.calls, self.lock = reply, [], threading.Lock()
        self.input_tokens = self.output_tokens = self.answered = 0
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def lm(self, provider="vllm", **settings):
        chosen = {name: value.format(self.url) for name, value in PROVIDERS[provider].items()}
        return dspy.LM(**{"api_key": KEY, "cache": False, "engine": "litellm", **chosen, **settings})


class _Http(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def handle_error(self, request, client_address):
        """Clients that time out or are killed hang up, as the tests mean them to."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        server, body = self.server.owner, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turns = body.get("messages") or body.get("input") or body.get("contents")
        if turns is None:  # Ollama's client asks about the model.
            return self._send(200, {})
        with server.lock:
            call = Call([_text(turn) for turn in turns if turn.get("role") == "user"], body, len(server.calls))
            server.calls.append(call)
        reply = server.reply(call)
        if isinstance(reply, Fault):
            return self._fail(reply)
        reply = Reply(reply) if isinstance(reply, str) else reply
        read, written = len(json.dumps(body)) // 4, len(reply.text) // 4 + 1
        with server.lock:
            server.input_tokens += read
            server.output_tokens += written
            server.answered += 1
        return self._send(200, _wire(self.path, body.get("model", "model"), reply, read, written))

    def _fail(self, fault):
        if fault.kind == "garbage":
            return self._send(200, b'{"choices": [{"mess')
        if fault.kind in ("drop", "hang"):
            time.sleep(3 if fault.kind == "hang" else 0)
            self.close_connection = True
            return None
        error = {"message": fault.message, "type": "invalid_request_error", "code": fault.code}
        return self._send(fault.kind, {"error": error}, fault.retry_after)

    def _send(self, status, body, retry_after=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if retry_after is not None:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(data)


def _text(turn):
    content = turn.get("content") or turn.get("parts")
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _wire(path, model, reply, read, written):
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    message = {"role": "assistant", "content": reply.text}
    if path.endswith("/responses"):
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output = [{"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}]
        frame = {"id": "r", "object": "response", "created_at": 1, "model": model, "status": "completed"}
        return {**frame, "output": output, "usage": usage}
    if path.endswith("/messages"):
        frame = {"id": "m", "type": "message", "role": "assistant", "model": model, "stop_reason": "end_turn"}
        return {**frame, "content": [{"type": "text", "text": reply.text}], "usage": usage}
    if "generateContent" in path:
        candidate = {"content": {"role": "model", "parts": [{"text": reply.text}]}, "finishReason": "STOP"}
        counts = {"promptTokenCount": read, "candidatesTokenCount": written, "totalTokenCount": read + written}
        return {"candidates": [candidate], "usageMetadata": counts}
    if path.endswith("/api/chat"):
        return {"model": model, "message": message, "done": True, "prompt_eval_count": read, "eval_count": written}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    choices = [{"index": 0, "message": message, "finish_reason": reply.finish}]
    return {"id": "c", "object": "chat.completion", "created": 1, "model": model, "choices": choices, "usage": usage}

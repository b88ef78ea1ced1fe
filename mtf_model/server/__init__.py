"""An HTTP server for one model, which speaks OpenAI's API. Start reading at `app.py`."""

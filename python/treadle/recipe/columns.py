"""The columns that say what a row means. Any other is for reward functions alone."""

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("user", "instruction", "query")
ANSWERS = ("completion", "assistant", "output", "response", "chosen")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
PASSAGES = ("input", "context", "passage")
SYSTEMS = ("system", "system_prompt", "system_message")
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
MARKS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_weight")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
STARTS = ("input_ids", *CHATS, "prompt", "text", *QUESTIONS)
_OF_TOKENS = ("labels", "attention_mask", *MASKS, "seq_lengths", "position_ids")
_OF_CHATS = ("tools", "functions", "toolconfig", "documents", "chat_template_kwargs")
_OF_TURNS = ("history", "reasoning_content", "enable_thinking")
READ = dict.fromkeys((
    *STARTS, *ANSWERS, *PASSAGES, *SYSTEMS, *MARKS, *WEIGHTS, *MEDIA,
    *_OF_TOKENS, *_OF_CHATS, *_OF_TURNS, *REJECTED,
))  # fmt: skip

"""RMM: topic memories of a conversation, and a reranker that learns from citations."""

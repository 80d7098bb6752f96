"""Files of prompts to tables that the experiments take. It knows nothing of models."""

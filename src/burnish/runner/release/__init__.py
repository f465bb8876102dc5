"""Keep the champion's record, its weights and MLflow's registry in agreement."""

"""The paths under which DeepSpeed-Chat's scripts import step 3's engine and trainer."""

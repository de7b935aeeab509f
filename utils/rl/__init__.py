"""What every recipe for reinforcement learning needs: samples, their schedule, rewards, tools and reports."""
